# Zensical builds the manual from this file.
site_name: fl-jax
site_description: Federated learning with user-level differential privacy for speech recognition
use_directory_urls: false  # So that site/ also opens from the disk.

theme:
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - index.md
  - tutorial.md
  - How to:
      - Prepare a corpus: data.md
      - Choose a cohort and noise: planning.md
      - Score and compare models: scores.md
      - Measure what a model leaks: leakage.md
      - Make figures for a paper: figures.md
      - Run a study: studies.md
      - Tune a pretrained model: pretrained.md
      - Decode, with or without a language model: decoding.md
      - Give clients a memory: memory.md
      - Do without a trusted server: secure_aggregation.md
      - Train your own speech model: own_model.md
      - Use more hardware: scaling.md
      - Run the paper's experiments: paper.md
  - Explanation:
      - epsilon.md
      - method.md
      - results.md
      - performance.md
      - limits.md
      - architecture.md
  - Reference:
      - configuration.md
      - runs.md
      - Privacy accounting: privacy.md
      - python.md
      - api.md
      - reference.md

markdown_extensions:
  - toc: {permalink: true, slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ""}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Docstrings name only the arguments that need words.
            docstring_options: {warnings: false}
            docstring_section_style: list
            filters:
              - "!^_"
              # For fl-jax's own use.
              - "!^(broadcast|placed|trained|generator|eligible|groups|layer_bounds)$"
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

"""MMS (arXiv:2305.13516) has adapters, a head and a vocabulary for each language."""

import dataclasses
from pathlib import Path

from fl_jax.errors import UsageError
from fl_jax.models.pretrained import hub
from fl_jax.models.pretrained.checkpoint import TOKENIZER_CONFIG, Checkpoint, read_tensors
from fl_jax.models.pretrained.ctc_head import HEAD, HEAD_BIAS, with_vocabulary
from fl_jax.models.pretrained.tokenizer_files import CTC_MARKS, ctc_token, vocabularies_by_language


def in_language(checkpoint: Checkpoint, code: str) -> Checkpoint:
    """A model of that one language. `code` is among `vocabularies_by_language`."""
    file, source = f"adapter.{code}.safetensors", checkpoint.source
    is_loaded = checkpoint.document(TOKENIZER_CONFIG).get("target_lang") == code
    folder = Path(source.name)
    if hub.is_hub_name(source.name):
        folder = hub.download(source.pinned, [file], needs_weights=not is_loaded)
    if (folder / file).is_file():
        stored, digest = read_tensors([folder / file])
        body = f"{checkpoint.config['model_type']}."
        weights = {name.removeprefix(body): x for name, x in stored.items()}
        wanted = {HEAD, HEAD_BIAS, *(x for x in checkpoint.weights if ".adapter_layer." in x)}
        if odd := sorted(wanted ^ set(weights)):
            raise UsageError(f"{file} does not fit {source.name}: only one of them has {odd[0]}.")
        checkpoint = dataclasses.replace(checkpoint.with_weights(weights), language_sha256=digest)
    elif not is_loaded:
        raise UsageError(
            f"{source.name} has no {file}. Pickled weights such as adapter.{code}.bin can run "
            "code, and are refused."
        )
    marks = {role: ctc_token(checkpoint, role) for role in (*CTC_MARKS, "word_delimiter_token")}
    return with_vocabulary(checkpoint, vocabularies_by_language(checkpoint)[code], marks)

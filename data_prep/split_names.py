"""What corpora call their splits."""

# Not Common Voice's `validated`, which is trained on.
NAMES_OF = {
    "train": ("train", "training"),
    "dev": ("dev", "devel", "development", "val", "valid", "validation"),
    "test": ("test", "testing", "eval", "evaluation"),
}
HELD_OUT = "|".join((*NAMES_OF["dev"], *NAMES_OF["test"]))

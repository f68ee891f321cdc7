"""CTC beam search and its language models. They run on the host, and know no recogniser."""

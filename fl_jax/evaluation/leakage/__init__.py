"""What a trained recogniser gives away of the speakers whom it trained on."""

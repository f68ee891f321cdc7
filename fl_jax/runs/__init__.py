"""What is stored: runs, exports and starting models. Opening, resuming and exporting them."""

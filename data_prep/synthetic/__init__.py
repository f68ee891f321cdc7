"""A small source-filter synthesiser that speaks the English digits in many voices."""

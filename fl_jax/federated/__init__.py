"""The round for any model and loss, its cohorts, its published methods and its audit."""

"""Published methods, written as a user could write them: on the public seams alone."""

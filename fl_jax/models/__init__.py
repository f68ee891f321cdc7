"""Speech models, as pure functions of a pytree of weights."""

"""From a mechanism to its (ε, δ), and back to the noise. Nothing here touches a model."""

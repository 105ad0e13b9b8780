"""Networks: the built-in one, and the normalisation and noise that unilab puts around any."""

"""Text from a causal or an encoder-decoder model, a token at a time."""

"""From a request's tensors to what a network reads: checked options, token ids and pixels."""

"""Update rules over one flat vector of parameters.

`torch.optim` imports torch's compiler, which doubles the time to the first update, and it has no
RMSprop of TensorFlow's kind.
"""

"""The policy's network: an encoder, then a core, then a policy head and a value head.

factory.py          `build_model` makes the network that the settings describe.
actor_critic.py     `ActorCritic` joins the parts. The cores are here too.
encoders.py         The built-in encoders, and the autoencoder behind --encoder-from.
custom_encoder.py   Adapts a user's module to be the encoder.
heads.py            The policy heads, and the Q critic.
distributions.py    The distributions over actions that the policy heads return.
layers.py           Linear and convolutional layers, in the forms that are fastest on a CPU.
normalizers.py      The running statistics of observations and rewards.
"""

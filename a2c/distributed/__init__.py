"""Training one agent on several processes, which are called ranks.

communicator.py has the messages between ranks, and does not import torch. shard.py has the rest:
one rank's share of the environments, and the communicator for several ranks.
"""

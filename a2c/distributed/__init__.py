"""Training one agent on several processes, which are called ranks.

communicator.py    The messages between ranks, and the version for a single process. It does
                   not import torch, so a run can use it before it has checked its settings.
process_group.py   The version for several ranks, built on torch.distributed.
shard.py           One rank's share of the environments, and means over all ranks.
"""

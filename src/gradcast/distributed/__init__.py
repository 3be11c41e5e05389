"""Embedding tables and vocabularies that are sharded over the ranks of a `torchrun` job.

Rank 0 runs the same program as a single process: it reads the log and writes the model directory. Its policy and
vocabulary are proxies: all ranks execute each method call together, each on its own shard.

Other packages import only `runtime`, the one module here that does not need torch.
"""

"""Bytes: the files of a checkpoint, snapshots, hashes, frozen tensors and pinned memory."""

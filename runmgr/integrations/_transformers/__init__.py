"""The parts of the Transformers Trainer. A test pins the private names that they rely on."""

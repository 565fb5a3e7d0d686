"""The parts of the Lightning Trainer. They use private names of Lightning's, which a test pins."""

"""Finding out whether a resume is exact, and saying so early where it cannot be."""

"""The batches of a pass, drawn so that a resume finds its place among them."""

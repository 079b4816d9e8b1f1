"""DIVERSED (Wang et al., arXiv 2604.07622): a trained head sets the draft's weight by position."""

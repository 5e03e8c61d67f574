"""gradsum compare: one training over allreduce libraries and over gradsum, side by side."""

"""From an image file to what an image encoder reads.

`picture.py` opens the file, and `tiling.py` cuts it into tiles and says what they cost in positions.
"""

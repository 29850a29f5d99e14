"""Checking a fine-tune's data. A row passes through the files in this order:

`shapes.py` reads it, `trainer.py` makes the ids and the mask that a trainer would, `faults.py` judges
those, and `dataset.py` counts the faults. `generation_tag.py` mends a template that cannot give a mask.
"""

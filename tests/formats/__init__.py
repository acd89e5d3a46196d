"""Files that releases wrote, which every later release must go on from."""

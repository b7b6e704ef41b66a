"""Run targets on releases that had a real fault, and on those that fixed it: tox -e replay"""

"""Scores the stored results against a site's verdicts and reference diagnoses.

cohort      loads the studies with their ground truth
weighting   corrects for how the labelled studies were chosen
scoring     computes the metrics of any subset
subgroups   groups studies by scanner, sequence, age, year and model
notes       explains what is missing or limited
validating  the use case
"""

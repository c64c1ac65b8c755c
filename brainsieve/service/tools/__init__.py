"""Running the site's own tools on studies. See docs/tools.md.

config      reads `tools.toml`
runs        requests: creates, controls and presents runs; it loads no imaging library
digests     decides whether a stored result is up to date
inputs      writes a study's aligned series and its mask for a tool
process     runs a tool's command in a private directory, through `supervisor`
supervisor  a separate program that enforces the limits, and outlives a killed worker to clean up
outputs     reads and validates what a tool left
masks       loads a stored mask, and makes it the study's current one
comparison  measures a tool's masks against the model's and the reviewers'
"""

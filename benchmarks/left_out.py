"""How well close-ups name the tumours of a source that their classifier never saw. Needs the `train` extra.

    python -m benchmarks.left_out ../shared/data

Each source of the training patients is left out in turn. The outlines are the true ones.
"""

import argparse
import io
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from brainsieve.models import load_model
from brainsieve.training.dataset import read_cases
from brainsieve.training.network import bank, closeups
from brainsieve.training.network.samples import INSERTED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    cases = [case for case in read_cases(parser.parse_args().data) if case.has_tumor]
    model = load_model()
    types, encoder = model.manifest["types"], closeups.load_encoder_graph(model)
    samples = [s for s in bank.build_bank(cases, 0) if s.sequence == "t1c" and s.source != INSERTED]
    examples = closeups.collect_examples(samples, encoder, None, seed=0)
    rows = []
    for source in np.unique(examples.sources):
        is_left_out = examples.sources == source
        head = np.load(io.BytesIO(closeups.fit_classifier(examples.select(~is_left_out), types)))
        named = np.array(types)[
            (examples.features[is_left_out] @ head["weights"].T + head["bias"]).argmax(axis=1)
        ]
        for label in np.intersect1d(examples.labels[is_left_out], examples.labels[~is_left_out]):
            predicted = named[examples.labels[is_left_out] == label]
            rows.append([source, label, len(predicted), f"{np.mean(predicted == label):.0%}"])
    print_table(
        "Most are changed as by another scanner", ["left out", "type", "close-ups", "named right"], rows
    )


if __name__ == "__main__":
    main()

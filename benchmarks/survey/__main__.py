"""python -m benchmarks.survey: try every denoiser class, and write results.csv beside this file."""

import csv
from pathlib import Path

from benchmarks.survey.denoisers import classes
from benchmarks.survey.trials import WORKS, Finding, finding

RESULTS = Path(__file__).with_name("results.csv")


def main() -> None:
    findings = [finding(cls) for cls in classes()]
    with RESULTS.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Finding._fields, *findings])
    visual = [x for x in findings if x.medium in ("picture", "video") and "UNet" not in x.denoiser]
    exact = sum(each.has_exact_text for each in visual)
    print(f"Piecewise, with exact text: {exact} of {len(visual)} picture and video transformers")
    print(f"Words: {sum(each.words == WORKS for each in findings)} of {len(findings)} denoisers")
    if wrong := [each for each in findings if "WRONG" in str(each)]:
        raise SystemExit("\n".join(map(str, wrong)))


if __name__ == "__main__":
    main()

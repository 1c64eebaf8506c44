"""The files that follow from the code. `make reference` writes them, and the tests compare them."""

import csv
import inspect
import json
import re

from benchmarks.verdicts import pages, results
from diffattn import Recipe
from diffattn.extend import Processor, SelectiveProcessor, Settings, Sparse
from diffattn.recipe import registry, verdicts
from tests import FROZEN, ROOT, conformance, public_names, tiny
from tests.conformance import EVERY_TRIAL
from tests.public_names import built_in_methods
from tests.tiny.newer import NEWER

SETTINGS = ROOT / "docs" / "methods" / "reference.md"
MODELS = ROOT / "docs" / "reference" / "models.md"
SURVEY = ROOT / "benchmarks" / "survey" / "results.csv"
EFFECTS = ROOT / "docs" / "results" / "effects.md"
CHOOSING = ROOT / "docs" / "guide" / "choosing.md"


def settings_of(name, cls):
    base = next(x for x in (Sparse, SelectiveProcessor, Processor, Settings) if issubclass(cls, x))
    rows = ["|Setting|Default|Meaning|", "|---|---|---|"]
    for key in registry.setting_names(cls):
        field, shared = cls.model_fields[key], base.model_fields.get(key)
        if not shared or (field.default, field.description) != (shared.default, shared.description):
            default = "required" if field.is_required() else f"`{registry.default_text(field)}`"
            meaning = " ".join((field.description or shared.description).split())
            rows.append("|".join(["", f"`{key}`", default, meaning.replace("|", "\\|"), ""]))
    about = inspect.getdoc(cls).splitlines()[0]
    evidence = pages.summary(name, results.read())
    return "\n".join(["", f"### {name}", "", about, evidence, "", *rows, ""])


def catalogue():
    return pages.catalogue(built_in_methods(), results.read())


def groups():
    return pages.groups(built_in_methods())


def settings_page():
    head = SETTINGS.read_text("utf-8").split("\n## ")[0]
    return head + "".join(
        f"\n## {heading}\n" + "".join(settings_of(x, built_in_methods()[x]) for x in names)
        for heading, names in groups().items()
    )


def models_page():
    trials = {name: each for name, each in EVERY_TRIAL.items() if " " not in name}
    by_denoiser, by_methods = {}, {}
    for case in tiny.CASES:
        by_denoiser.setdefault(type(tiny.denoiser(tiny.shared_pipe(case))), []).append(case)
    for cases in by_denoiser.values():
        names = by_methods.setdefault(frozenset(conformance.fitting(cases[0], trials)), {})
        names |= {type(tiny.shared_pipe(x)).__name__.removesuffix("Pipeline"): None for x in cases}
    table = "|Pipelines|Methods|\n|---|---|\n"
    for fitting, names in by_methods.items():
        choices = ("All but", trials.keys() - fitting), ("Only", fitting)
        opening, shown = min(choices, key=lambda choice: len(choice[1]))
        listed = ", ".join(f"`{each}`" for each in sorted(shown, key=str.lower))
        table += f"|{', '.join(names)}|{f'{opening} {listed}' if shown else 'All'}|\n"
    classes = dict.fromkeys(type(job.build()).__name__ for job in NEWER.values())
    newer = ", ".join(re.sub("(Modular)?Pipeline$", "", name) for name in classes)
    table += f"|{newer}|Tested with {', '.join(f'`{x}`' for x in conformance.ON_NEWER)}|\n"
    return re.sub(r"\|Pipelines\|.*\n(\|.*\n)*", table, MODELS.read_text("utf-8"))


def survey_page():
    with SURVEY.open(encoding="utf-8") as file:
        rows, groups = list(csv.DictReader(file)), {}
    for row in rows:
        sparse = "Yes" if row["has_exact_text"] == "True" else "Text may be approximated too"
        cells = (
            "Description" if row["is_described"] == "True" else "Probe",
            "Yes" if row["words"] == "works" else "Refused",
            sparse if row["piecewise"] == "works" else "Refused",
        )
        name = re.sub(r"(Transformer|DiT)([123]D)?(Model)?$|Model$", "", row["denoiser"])
        groups.setdefault(cells, []).append(name or row["denoiser"])
    table = "|Denoisers|Known by|Words|`Piecewise`|\n|---|---|---|---|\n"
    for cells, names in sorted(
        groups.items(), key=lambda x: (x[0][0], x[0][1] != "Yes", -len(x[1]))
    ):
        table += f"|{', '.join(names)}|{'|'.join(cells)}|\n"
    return re.sub(r"\|Denoisers\|.*\n(\|.*\n)*", table, models_page())


def with_tables(path, *tables):
    """The page, with each table in place of the one whose first heading is the same."""
    text = path.read_text("utf-8")
    for table in tables:
        first = re.escape(table.split("|")[1])
        before, after = re.split(rf"(?m)^\|{first}\|.*\n(?:\|.*\n)*", text)
        text = before + table + after
    return text


def effects_page():
    return with_tables(EFFECTS, *pages.effects_tables(results.read()))


def choosing_page():
    def link(name):
        others = (x for x in sorted(SETTINGS.parent.glob("*.md")) if x != SETTINGS)
        page = next((x for x in others if f"\n## {name}\n" in x.read_text("utf-8")), SETTINGS)
        return f"[`{name}`](../methods/{page.name}#{name.lower()})"

    *recommended, (_, research) = groups().items()
    rows = [
        ("" if n else heading, link(name), pages.summary(name, results.read()))
        for heading, names in recommended
        for n, name in enumerate(names)
    ]
    by_verdict = {}
    for name in research:
        by_verdict.setdefault(pages.standing(name, results.read()), []).append(link(name))
    return with_tables(
        CHOOSING,
        pages.table("You want to|Method|Evidence", rows),
        pages.table("Verdict|Methods", [(x, ", ".join(by_verdict[x])) for x in sorted(by_verdict)]),
    )


def stored_methods():
    """Every frozen sample of a method, as its settings."""
    first = json.loads((FROZEN / "recipe-1.json").read_text())
    workflows = json.loads((FROZEN / "workflows-1.json").read_text())
    later = [json.loads(path.read_text()) for path in sorted(FROZEN.glob("methods/*.json"))]
    return [first["workflow"], *first["processors"], *workflows, *later]


def opened(settings):
    if settings["name"] in registry.workflow_classes():
        return Recipe(workflow=settings).workflow
    return Recipe(processors=[settings]).processors[0]


def freeze_new_methods():
    """Each with the settings of its trial, or its defaults. No sample is ever written again."""
    for name in built_in_methods().keys() - {each["name"] for each in stored_methods()}:
        if trial := EVERY_TRIAL.get(name):
            case = next(x for x in trial.cases or tiny.CASES if not conformance.refusal(x, trial))
            active = conformance.listed(trial.active(tiny.CASES[case]))
        else:
            active = [built_in_methods()[name]()]
        sample = next(each for each in map(registry.to_settings, active) if each["name"] == name)
        (FROZEN / "methods").mkdir(exist_ok=True)
        (FROZEN / "methods" / f"{name}.json").write_text(json.dumps(sample, indent=2) + "\n")


FILES = {
    public_names.STUB: public_names.stub,
    SETTINGS: settings_page,
    MODELS: survey_page,
    EFFECTS: effects_page,
    CHOOSING: choosing_page,
    verdicts.FILE: catalogue,
}

if __name__ == "__main__":
    freeze_new_methods()
    for path, text in FILES.items():
        path.write_text(text(), "utf-8")

"""The attributes and methods of what users are handed or subclass, as text."""

import inspect
import operator

import diffattn
from diffattn import extend, families
from tests.surface import parameters

# Of these the manual names only a part.
NESTED = {
    "Call": "attention.q attention.k attention.v attention.scale geometry.grid layer.name "
    "layer.kind layer.block log.note",
    "Evaluation": "schedule.level schedule.noised schedule.clean schedule.index",
}


def received():
    """One of each, from a real generation."""
    seen = {}

    class _Spy(extend.SelectiveProcessor):
        def edits(self, call):
            seen.update(Call=call, Keys=call.find(["circle"]))
            return ()

        def after_step(self, now, stepped):
            seen.update(Evaluation=now, Pass=now.inputs, Stepped=stepped)

    stack = [diffattn.Piecewise(min_tokens=0), _Spy()]
    result = diffattn.Recipe(prompt="a circle", steps=1, processors=stack).run("cpu")
    with diffattn.attach(seen["Evaluation"].pipe) as attachment:
        seen.update(Attachment=attachment, Result=result, Report=result.report)
    processors = diffattn.attn_processors(seen["Evaluation"].denoiser)
    entry, speed = result.report.entries[0], result.report.speed
    return seen | {"AttnProcessors": processors, "Entry": entry, "Speed": speed}


def subclassed():
    names = ("Processor", "Workflow", "Outcome", "Family", "Stream", "Extras", "Recipe")
    homes = vars(extend) | vars(families) | {"Recipe": diffattn.Recipe}
    methods = ("Maps", "JEDI", "BlockSparse")
    return {name: homes[name] for name in names} | {n: getattr(diffattn, n) for n in methods}


def own_names(thing):
    cls = thing if inspect.isclass(thing) else type(thing)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("diffattn.")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    names |= set() if thing is cls else set(getattr(thing, "__dict__", ()))
    return sorted(name for name in names if not name.startswith(("_", "model_")))


def members():
    lines = set()
    for owner, thing in (received() | subclassed()).items():
        for path in (*own_names(thing), *NESTED.get(owner, "").split()):
            is_field = inspect.isclass(thing) and not hasattr(thing, path)
            member = None if is_field else operator.attrgetter(path)(thing)
            lines.add(f"{owner}.{path}{parameters(member) if inspect.isroutine(member) else ''}")
    return lines

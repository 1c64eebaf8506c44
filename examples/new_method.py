"""A method of your own. Run this file, or give it to any command as --plugin."""

from diffattn.extend import Gain, SelectiveProcessor, Word


class Sharpen(SelectiveProcessor):
    """Multiply the logits of some words."""

    words: list[Word]
    """The words or phrases."""
    strength: float = 1.5
    """The multiplier."""

    def layer_kinds(self):
        return ("cross", "joint")

    def edits(self, call):
        keys = call.find(self.words)  # members: (batch, keys, words), 1 where a key is a word's
        yield Gain(keys.positions, self.strength ** keys.members.sum(-1)[:, None, None])


if __name__ == "__main__":
    from diffattn import Recipe

    Recipe(prompt="a red circle", processors=[Sharpen(["red"])]).run().save("sharp.png")

"""Guidance of your own, by a side pass. Run this file, or give it to any command as --plugin."""

import torch

from diffattn.extend import Output, Processor


class PerturbedAttention(Processor):
    """Guide away from a prediction in which the picture's tokens do not see each other.

    This is perturbed-attention guidance (Ahn et al., 2024, arXiv 2403.17377). In joint attention
    each token still sees the text. Other processors do not edit the perturbed pass.
    """

    scale: float = 3.0
    """The weight of the difference between the plain and the perturbed prediction."""

    usual_depth = (6 / 16, 7 / 16)  # without `layers=`; in Stable Diffusion, the middle block

    def layer_kinds(self):
        return ("self", "joint")

    def add_guidance(self, now, positive):
        perturbed = now.run(now.inputs.only("positive"), self.perturb)
        return self.scale * (positive - perturbed)

    def perturb(self, call):
        picture, text = call.picture, call.text  # self-attention has an empty slice of text

        def to_itself_and_text(out, again):
            a = again.attention
            q, k, v = a.q[:, :, picture].float(), a.k.float(), a.v.float()
            to_itself = a.scale * (q * k[:, :, picture]).sum(-1, keepdim=True)
            to_text = a.scale * q @ k[:, :, text].mT
            if a.bias is not None:  # the model's mask, which hides the text's padding
                to_text += a.bias.expand(*out.shape[:3], -1)[:, :, picture, text]
            p = torch.cat([to_itself, to_text], -1).softmax(-1)
            new = p[..., :1] * v[:, :, picture] + p[..., 1:] @ v[:, :, text]
            return out.slice_scatter(new.to(out.dtype), 2, picture.start, picture.stop)

        yield Output(to_itself_and_text)


if __name__ == "__main__":
    from diffattn import Recipe

    Recipe(prompt="a red circle", processors=[PerturbedAttention(scale=1)]).run().save("pag.png")

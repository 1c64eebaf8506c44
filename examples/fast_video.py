"""A clip with sparse attention, and what that gained: python fast_video.py [MODEL [STEPS]]"""

import sys

import diffattn

recipe = diffattn.Recipe(
    model=sys.argv[1] if len(sys.argv) > 1 else "demo:video-large",
    steps=int(sys.argv[2]) if len(sys.argv) > 2 else None,
    prompt="a red circle moving left",
    seed=0,
    processors=[diffattn.Piecewise(density=0.125)],  # lower is faster, and less faithful
)
result = recipe.run()

print(result.report)
result.save("fast.mp4")

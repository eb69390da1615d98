"""Draws envs.png, a picture of each built-in env: `python docs/images/draw_envs.py`."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

import envserver
from envserver.cli.record import play

STEPS = {
    "CartPole-v1": 8,
    "Pendulum-v1": 5,
    "Acrobot-v1": 60,
    "MountainCar-v0": 30,
    "Catch-v0": 12,
    "ConnectFour-v0": 15,
    "MinVertexCover-v0": 12,
}
OPTIONS = {"MinVertexCover-v0": {"min_nodes": 24, "max_nodes": 24}}
HEIGHT, GAP, CAPTION = 180, 14, 40

with envserver.connect() as client:
    tiles = {}
    for name, steps in STEPS.items():
        with client.open(name, 1, options=OPTIONS.get(name)) as pool:
            frame = play(pool, steps, seed=0)[-1].convert("RGB")
        tiles[name] = ImageOps.contain(frame, (2 * HEIGHT, HEIGHT), Image.Resampling.LANCZOS)

width = sum(tile.width + GAP for tile in tiles.values()) + GAP
sheet, left = Image.new("RGB", (width, GAP + HEIGHT + CAPTION), "white"), GAP
pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(20)
for name, tile in tiles.items():
    sheet.paste(tile, (left, GAP))
    pen.text((left + tile.width / 2, GAP + HEIGHT + CAPTION / 2), name, "#333", font, "mm")
    left += tile.width + GAP
sheet.quantize(128).save(Path(__file__).with_name("envs.png"), optimize=True)

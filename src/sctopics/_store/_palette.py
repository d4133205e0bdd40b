"""The default topic colours."""

from colorsys import hls_to_rgb

_OKABE_ITO = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
# From Glasbey's palette as colorcet has it (glasbey_bw, CC BY 4.0), without the darkest, lightest
# and most saturated colours. Each maximises the CAM02-UCS distance to its predecessors under
# normal vision, protanopia and deuteranopia. The first few are reordered to alternate in lightness.
_GLASBEY = (
    "#6c004f", "#7ad9ab", "#4b4101", "#a27fff", "#2a6257", "#5801aa", "#8e372f", "#95835e",
    "#685a83", "#ffbbd3", "#aeaac9", "#224069", "#9cb844", "#b4015e", "#f99e77", "#6c8283",
    "#9be4ff", "#006905", "#00431e", "#5b8b33", "#8eab9a", "#dce2a5", "#9f00bf", "#a06162",
    "#ff73ff", "#ddb3fd", "#00dfdf", "#a37bb3", "#0a8a96", "#633339", "#836a1d", "#465d33",
)  # fmt: skip
# Steps of the golden angle never return to the same hue.
_GOLDEN_ANGLE_TURNS = 0.381966


def get_default_colors(n_topics: int) -> list[str]:
    """Return one hex colour per topic. A topic's colour does not depend on `n_topics`."""
    colours = [*_OKABE_ITO, *_GLASBEY][:n_topics]
    for index in range(len(colours), n_topics):
        rgb = hls_to_rgb(index * _GOLDEN_ANGLE_TURNS % 1, (0.35, 0.55, 0.75)[index % 3], 0.6)
        colours.append("#" + bytes(round(255 * channel) for channel in rgb).hex())
    return colours

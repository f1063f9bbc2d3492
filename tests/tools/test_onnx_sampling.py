"""The ops that read an image between its pixels, against ONNX Runtime."""

import numpy as np
import pytest
from against_runtime import check, check_image
from driver import floats, ints, make_model, node


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    "mode, sides, corners",
    [
        ("linear", (5, 7), 0),
        ("linear", (3, 4, 5), 1),
        ("nearest", (5, 7), 1),
        ("nearest", (3, 4, 5), 0),
        ("cubic", (5, 7), 0),
        ("cubic", (5, 7), 1),
    ],
)
def test_grid_sample(graft, mode, sides, corners, padding):
    axes = len(sides)
    inputs = {"x": floats(2, 3, *sides), "grid": floats(2, *[6] * axes, axes) * 1.3}
    shapes = {"x": ["n", "c", *"dhw"[:axes]], "grid": ["m", *"pqr"[:axes], axes]}
    op = node(
        "GridSample", "x,grid", mode=mode, padding_mode=padding, align_corners=corners
    )
    check(graft, op, inputs, shapes=shapes)


def test_points_far_outside_read_zero(graft):
    """Even beside a pixel that is not finite."""
    far = np.float32([[np.inf, 0], [0, -np.inf], [1e30, 1e30], [-3, -1]])
    inputs = {"x": np.full((1, 1, 2, 2), np.inf, np.float32), "grid": far[None, None]}
    zeros = np.zeros((1, 1, 1, 4), np.float32)
    check(graft, node("GridSample", "x,grid"), inputs, expected=[zeros])


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("sides", [(4, 5), (3, 2, 4)])
def test_affine_grid(graft, sides, corners):
    op = node("AffineGrid", "theta,size", align_corners=corners)
    theta = floats(2, len(sides), len(sides) + 1)
    check(graft, op, {"theta": theta}, {"size": ints(2, 3, *sides)})


@pytest.mark.parametrize("names", ["x,w,offsets", "x,w,offsets,b,mask"])
def test_deformed_convolution(graft, names):
    attributes = {"strides": [2, 1], "pads": [1, 0, 1, 2], "dilations": [1, 2]}
    op = node("DeformConv", names, group=2, offset_group=3, **attributes)
    inputs = {"x": floats(2, 6, 7, 5), "offsets": floats(2, 36, 4, 5)}
    inputs["mask"] = floats(2, 18, 4, 5)
    shapes = {"x": ["n", 6, "h", "w"], "offsets": ["n", 36, "p", "q"]}
    check(graft, op, inputs, {"w": floats(4, 3, 3, 2), "b": floats(4)}, shapes, 19)


def test_deformed_convolution_of_other_channels_is_refused(graft):
    inputs = {
        "x": floats(1, 3, 2, 2),
        "w": floats(1, 2, 1, 1),
        "at": floats(1, 2, 2, 2),
    }
    path = graft.save(make_model([node("DeformConv", "x,w,at")], inputs))
    assert "the input has shape [1,3,2,2], not [1,2,2,2]" in graft.error(
        "explain", path
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    "op, opset, scales",
    [("Upsample", 7, (2, 1.7)), ("Upsample", 9, (3, 1.5)), ("Resize", 10, (0.6, 1.7))],
)
def test_old_resize(graft, op, opset, scales, mode):
    scales = np.float32([1, 1, *scales])
    stated = {"scales": scales.tolist()} if opset == 7 else {}
    op = node(op, "x" if stated else "x,scales", mode=mode, **stated)
    check_image(graft, op, floats(2, 3, 9, 20), {"scales": scales}, opset)


def test_scale_is_the_fraction_that_it_rounds(graft):
    """As a float, 0.7 is a little less."""
    op = node("Resize", "x,,scales", mode="linear")
    check_image(graft, op, floats(1, 2, 10), {"scales": np.float32([1, 1, 0.7])})


def test_scales_that_undo_each_other_keep_a_size(graft):
    nodes = [
        node("Resize", "x,,up", "long", mode="nearest"),
        node("Resize", "long,,down", "short", mode="nearest"),
        node("Sub", "short,x"),
    ]
    scales = {"up": np.float32([1, 300]), "down": np.float32([1, 1 / 300])}
    inputs = {"x": floats(2, 5)}
    model = make_model(nodes, inputs, scales, {"x": [2, "n"]})
    np.testing.assert_array_equal(graft.run(graft.save(model), inputs)["y"], 0)


def test_pads_as_attributes(graft):
    op = node("Pad", "x", pads=[0, 0, 2, 0, 1, 3], value=1.5)
    check_image(graft, op, floats(2, 3, 4), opset=10)


@pytest.mark.parametrize(
    "attributes, opset",
    [
        ({"spatial_scale": 0.5}, 16),
        ({"mode": "max", "sampling_ratio": 1}, 16),
        (
            {
                "sampling_ratio": 2,
                "coordinate_transformation_mode": "output_half_pixel",
            },
            16,
        ),
        ({}, 11),
    ],
)
def test_regions_of_interest(graft, attributes, opset):
    """Regions that are large, small, partly outside and empty."""
    rois = np.float32([[0, 1, 17, 13], [2.2, 3, 2.9, 4], [-5, -4, 6, 30], [4, 4, 4, 4]])
    inputs = {"x": floats(2, 3, 9, 11), "rois": rois, "images": ints(1, 0, 1, 1)}
    shapes = {"x": ["n", 3, "h", "w"], "rois": ["r", 4], "images": ["s"]}
    op = node(
        "RoiAlign", "x,rois,images", output_height=3, output_width=2, **attributes
    )
    check(graft, op, inputs, None, shapes, opset)


def test_scales_from_data(graft):
    inputs = {"x": floats(2, 3, 9, 20), "scales": np.float32([1, 1, 1.3, 0.45])}
    check(graft, node("Resize", "x,,scales", mode="cubic"), inputs)

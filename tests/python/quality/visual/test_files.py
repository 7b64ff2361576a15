import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from full_disk import files_limited_to
from gating import gate_case
from narrowbit._quality.visual import is_media
from narrowbit._quality.visual.frames import as_floats, as_rgb
from narrowbit._quality.visual.media import check_destination, read_pixels, write_media


@pytest.fixture
def av():
    return pytest.importorskip("av")


def read(path):
    return as_floats(as_rgb(read_pixels(path, "it").array))


def saved(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def write_deep_png(path, values, orientation=1):
    """Pillow writes 16 bits only in grey."""
    height, width, channels = values.shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, kind, 0, 0, 0),
        b"eXIf" + exif(orientation).tobytes().removeprefix(b"Exif\0\0"),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND",
    )
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_each_mode_reads_as_its_colours(picture, tmp_path, mode):
    image = Image.fromarray(picture()).convert(mode)
    path = saved(image, tmp_path / ("a.tiff" if mode == "CMYK" else "a.png"))
    assert np.allclose(read(path), np.asarray(image.convert("RGB")) / 255)


def test_what_is_transparent_lies_over_white(picture, tmp_path):
    rgba = Image.fromarray(np.dstack([picture(), picture(1)[..., 0]]))
    palette = Image.fromarray(picture()).quantize(4)
    for path in saved(rgba, tmp_path / "a.png"), saved(palette, tmp_path / "b.png", transparency=2):
        with Image.open(path) as image:
            flat = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        assert np.allclose(read(path), np.asarray(flat)[..., :3] / 255, atol=0.6 / 255)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_sixteen_bits_are_all_kept(tmp_path, channels):
    if channels > 1:
        pytest.importorskip("av")
    values = np.random.default_rng(0).integers(2**16, size=(40, 48, channels))
    expected = np.rot90(values, -1) / 65535
    if channels in (2, 4):
        expected = expected[..., :-1] * expected[..., -1:] + 1 - expected[..., -1:]
    found = read(write_deep_png(tmp_path / "a.png", values, orientation=6))
    assert np.abs(found - expected).max() < 1e-6


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("shape", [(40, 48), (40, 48, 3)])
def test_sixteen_bit_tiff(tmp_path, av, shape, order):
    tifffile = pytest.importorskip("tifffile")
    values = np.random.default_rng(0).integers(2**16, size=shape).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", values, byteorder=order)
    assert np.abs(read(tmp_path / "a.tif") - np.atleast_3d(values) / 65535).max() < 1e-6


def test_a_sixteen_bit_copy_equals_its_eight_bit_original(picture, tmp_path):
    grey = picture()[..., 0]
    deep = saved(grey.astype(np.uint16) * 257, tmp_path / "deep.png")
    lpips, psnr, _ = gate_case(saved(grey, tmp_path / "grey.png"), deep).metrics
    assert (lpips.value, psnr.value) == (0, 100)


def test_a_float_tiff_needs_its_range(picture, tmp_path):
    grey = picture()[..., 0]
    path = saved((grey / 255).astype(np.float32), tmp_path / "a.tiff")
    with pytest.raises(ValueError, match=r"a\.tiff holds float32.*state its value range"):
        gate_case(grey, path)
    assert gate_case(grey, path, value_range=(0, 1)).metrics[0].value == 0


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_upright(picture, tmp_path, orientation, suffix):
    path = saved(picture(), tmp_path / f"a{suffix}", exif=exif(orientation))
    with Image.open(path) as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    assert upright.shape[:2] == ((48, 40) if orientation > 4 else (40, 48))
    assert np.allclose(read(path), upright / 255)


@pytest.mark.parametrize("suffix", [".png", ".webp", ".jpg", ".mkv", ".mp4", ".webm", ".gif"])
@pytest.mark.parametrize("width", [48, 47])
def test_what_is_written_reads_back(picture, clip, tmp_path, suffix, width):
    if suffix in (".mkv", ".mp4", ".webm"):
        pytest.importorskip("av")
    frames = (picture if suffix in (".png", ".webp", ".jpg") else clip)(width=width) / 255
    write_media(tmp_path / f"a{suffix}", frames)
    found = read(tmp_path / f"a{suffix}")
    assert found.shape == frames.shape
    assert np.abs(found - frames).mean() < (1e-6 if suffix in (".png", ".webp", ".mkv") else 0.05)


def test_a_refused_write_keeps_the_old_file(picture, clip, tmp_path):
    path = tmp_path / "a.png"
    path.write_text("old")
    with pytest.raises(ValueError, match="holds NaN"):
        write_media(path, picture() * np.nan)
    with pytest.raises(ValueError, match="to hold a clip"):
        write_media(path, clip())
    with pytest.raises(FileNotFoundError, match="does not exist"):
        write_media(tmp_path / "absent" / "a.png", picture())
    assert path.read_text() == "old"


def test_clips_of_different_lengths_are_not_cut_to_fit(clip, tmp_path, av):
    write_media(tmp_path / "a.mp4", clip(frames=5))
    write_media(tmp_path / "b.mkv", clip(frames=4))
    with pytest.raises(ValueError, match=r"a\.mp4 has 5 frames, but .*b\.mkv has 4"):
        gate_case(tmp_path / "a.mp4", tmp_path / "b.mkv")


def test_a_clip_is_turned_upright(clip, tmp_path, av):
    write_media(tmp_path / "a.mp4", clip())
    data = (tmp_path / "a.mp4").read_bytes()
    matrix = data.index(b"tkhd") + 44
    clockwise = struct.pack(">9i", 0, 2**16, 0, -(2**16), 0, 0, 0, 0, 2**30)
    (tmp_path / "b.mp4").write_bytes(data[:matrix] + clockwise + data[matrix + 36 :])
    assert np.array_equal(read(tmp_path / "b.mp4"), np.rot90(read(tmp_path / "a.mp4"), -1, (1, 2)))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".mp4", ".npy"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_file_is_named(picture, clip, tmp_path, suffix, kept):
    path = tmp_path / f"cut{suffix}"
    if suffix == ".mp4":
        pytest.importorskip("av")
    (np.save if suffix == ".npy" else write_media)(path, clip() if suffix == ".mp4" else picture())
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"cut{suffix} is not a"):
        gate_case(path, path)


@pytest.fixture
def folders(picture, tmp_path):
    for seed, name in enumerate(["one", "two", "more/one"]):
        saved(picture(seed), tmp_path / "a" / f"{name}.png")
        saved(picture(9 if name == "two" else seed), tmp_path / "b" / f"{name}.bmp")
    (tmp_path / "a" / "prompts.txt").write_text("not a picture")
    (tmp_path / "b" / "._one.png").write_text("another system's metadata")
    return tmp_path / "a", tmp_path / "b"


def test_folders_match_by_name(folders):
    differs = {one.name: one.scores["lpips"] > 0 for one in gate_case(*folders).samples}
    assert differs == {"more/one": False, "one": False, "two": True}


def test_folders_that_do_not_match_are_refused(folders, picture, clip):
    first, second = folders
    with pytest.raises(ValueError, match="only one of"):
        gate_case(first, second / "one.bmp")
    with pytest.raises(FileNotFoundError, match=r"absent\.png does not exist"):
        gate_case(first, second / "absent.png")
    for folder in folders:
        write_media(folder / "z.gif", clip())
    with pytest.raises(ValueError, match="need separate cases"):
        gate_case(*folders)
    (second / "two.bmp").rename(second / "three.bmp")
    with pytest.raises(ValueError, match=r"b lacks two\.png; .*a lacks three\.bmp"):
        gate_case(*folders)
    saved(picture(), first / "one.jpg")
    with pytest.raises(ValueError, match="several named one"):
        gate_case(*folders)


def test_a_models_folder_is_not_media(folders, tmp_path):
    first, _ = folders
    assert is_media(first)
    assert is_media("absent.PNG")
    (first / "model_index.json").write_text("{}")
    (tmp_path / "empty").mkdir()
    assert not any(map(is_media, [first, tmp_path / "empty", "org/model", [], None]))


@pytest.mark.parametrize("name", ["a.png", "a.mp4"])
def test_a_full_disk_keeps_the_old_file(picture, clip, name, tmp_path):
    (tmp_path / name).write_text("old")
    frames = picture() if name == "a.png" else clip()
    with pytest.raises(OSError, match=f"cannot write .*{name}"), files_limited_to(100):
        write_media(tmp_path / name, frames)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_what_the_write_would_refuse_is_refused_before_any_drawing(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(FileExistsError, match="not a plain file"):
        check_destination(tmp_path / "a.png", is_clip=False)

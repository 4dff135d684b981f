"""Run .tflite and .onnx files in the aarch64 builds of LiteRT and ONNX Runtime, and compare them with this machine's.

It needs Debian or Ubuntu on x86, and micromamba. The first run unpacks qemu-user, a C library, Python and the two
runtimes into a folder, and installs nothing. Emulation judges results, not speed.
"""

import argparse
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

CHECKOUT = Path(__file__).resolve().parents[1]
DEBIAN = "qemu-user-static", "libc6-arm64-cross", "libgcc-s1-arm64-cross", "libstdc++6-arm64-cross"
RUNTIMES = "ai-edge-litert", "onnxruntime"
# By model of qemu, what its /proc/cpuinfo says. LiteRT crashes on the host's, and picks its kernels by this.
CPUS = {
    "cortex-a72": ("fp asimd crc32 cpuid", "0xd08"),
    "neoverse-n1": ("fp asimd crc32 atomics fphp asimdhp cpuid asimdrdm asimddp", "0xd0c"),
}


def install(root: Path) -> None:
    def run(*command: object) -> None:
        subprocess.run(list(map(str, command)), cwd=root, check=True)

    root.mkdir(parents=True, exist_ok=True)
    run("apt-get", "download", *DEBIAN)
    for package in root.glob("*.deb"):
        run("dpkg", "--extract", package, root)
    run(
        "micromamba", "create", "-qy", "-p", root / "python", "--platform=linux-aarch64", "-cconda-forge", "python=3.11"
    )
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    wheels = [f"{name}=={version(name)}" for name in RUNTIMES]
    options = "--quiet", "--upgrade", "--target=wheels", "--only-binary=:all:", "--python-version=3.11"
    run(sys.executable, "-m", "pip", "install", *options, *platforms, *wheels)
    (root / "installed").touch()


def emulated(root: Path, cpu: str, *arguments: object) -> None:
    system, (features, part) = root / "usr/aarch64-linux-gnu", CPUS[cpu]
    (system / "proc").mkdir(exist_ok=True)
    fields = {"processor": 0, "Features": features, "CPU implementer": "0x41", "CPU architecture": 8, "CPU part": part}
    (system / "proc/cpuinfo").write_text("".join(f"{key}\t: {value}\n" for key, value in fields.items()))
    qemu = root / "usr/bin/qemu-aarch64-static", "-cpu", cpu, "-L", system
    command = *qemu, root / "python/bin/python3.11", __file__, *arguments
    environment = {"PYTHONPATH": f"{root / 'wheels'}:{CHECKOUT}", "ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run(list(map(str, command)), env=environment, check=True)


def first_outputs(path: Path, x: np.ndarray) -> np.ndarray:
    """One example at a time, which suits a fixed batch size of one too."""
    from _qat_plugin_launcher import import_without_keras

    import_without_keras()
    from qat_plugin.exporting.litert import runtime as litert
    from qat_plugin.exporting.onnx import runtime as onnx

    if path.suffix == ".tflite":
        runner = litert.Runner(path.read_bytes())
    else:
        name = onnx.onnxruntime.InferenceSession(path).get_inputs()[0].name
        runner = onnx.Runner(str(path), {name: "float32"}, optimized=True)
    return np.concatenate([runner.run([example[None]])[0] for example in x])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="an .npz file whose x is ready for the model")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--cpu", choices=list(CPUS), default="neoverse-n1", help="cortex-a72 has no dot products")
    parser.add_argument("--root", type=Path, default=CHECKOUT / ".aarch64", help="where the ARM system is unpacked")
    parser.add_argument("--save", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    x, root = np.float32(np.load(options.data)["x"][: options.samples]), options.root.resolve()
    outputs = [first_outputs(path, x) for path in options.files]
    if options.save:
        np.savez(options.save, *outputs)
        return
    if not (root / "installed").exists():
        install(root)
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "outputs.npz")
        emulated(root, options.cpu, options.data, *options.files, "--samples", len(x), "--save", saved)
        for path, here, there in zip(options.files, outputs, np.load(saved).values(), strict=True):
            agreement, difference = np.mean(here.argmax(-1) == there.argmax(-1)), np.abs(here - there).max()
            print(f"{path.name}: top-1 agrees with x86 on {agreement:.2%}; outputs differ by up to {difference:.3g}")


if __name__ == "__main__":
    main()

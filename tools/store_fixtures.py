"""Stores the tests' fixtures with a release: store_fixtures.py COMMIT FORMAT_VERSION

The release comes from the git history, and runs in a process of its own.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path


def store_case(case, stem: Path) -> None:
    import torch

    import fxquant

    torch.manual_seed(0)
    x = torch.randn(case.shape)
    prepared = case.prepare(x)
    fxquant.calibrate(prepared, [x])
    if case.refines:
        fxquant.refine(prepared, [x])
    optimizer = torch.optim.Adam(prepared.parameters(), 0.01)
    for step in range(case.steps):
        fxquant.Schedule(freeze_batch_norm=1, freeze_ranges=2).apply(prepared.train(), step)
        prepared(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    converted = fxquant.convert(prepared)
    with torch.no_grad():
        outputs = [model.eval()(x) for model in (prepared, converted)]
    states = [each.state_dict() for each in (prepared, converted, optimizer)]
    plain = [list(output) if isinstance(output, tuple) else output for output in outputs]
    torch.save({"input": x, "outputs": plain, "states": states}, f"{stem}.data")
    torch.save((prepared, converted, optimizer), f"{stem}.pickle")
    torch.save(next(prepared.children()), f"{stem}.part")
    fxquant.export(converted, f"{stem}.pt", x)
    if case.options.get("target") == "reference":
        fxquant.export(converted, f"{stem}.json", x, test_vectors=True)
    if case.options.get("target"):
        torch.save(fxquant.lower(converted, x), f"{stem}.lowered")


def store_others(path: Path) -> None:
    import torch
    from support import stored_models

    import fxquant

    model, x = stored_models.Residual().eval(), torch.randn(stored_models.IMAGES)
    fxquant.calibrate(wrapped := fxquant.auto_prepare(torch.nn.DataParallel(model)), [x])
    others = {
        "input": x,
        "output": wrapped.eval()(x).detach(),
        "wrapped": wrapped,
        "lowered": fxquant.lower(fxquant.convert(wrapped), x),
        "config": fxquant.Config(4, keep_float=[torch.nn.Linear]),
        "target": fxquant.Target.named("reference").extend("chip", ops={"mul": "float"}),
        "schedule": fxquant.Schedule(1, 2, 3),
        "report": fxquant.inspect(model, x),
        "comparison": fxquant.compare(wrapped, [x]),
        "guided": fxquant.GuidedTraining(stored_models.Residual()),
        "error": fxquant.ModelError("text"),
    }
    torch.save(others, path)


def store_pretrained(folder: Path) -> None:
    import torch
    from support import stored_models

    import fxquant

    prepared, ids = fxquant.auto_prepare(stored_models.encoder().eval()), torch.randint(9, (4, 8))
    fxquant.calibrate(prepared, [ids])
    for name, model in (("prepared", prepared), ("converted", fxquant.convert(prepared))):
        model.save_pretrained(folder / name)
        torch.save([ids, model(ids).last_hidden_state.detach()], folder / f"{name}.data")


def store_all(version: int, folder: Path) -> None:
    from support.stored_models import cases_of

    for name, case in cases_of(version).items():
        store_case(case, folder / name)
    store_others(folder / "others.pickle")
    if version >= 2:
        store_pretrained(folder)


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main() -> None:
    commit, version = sys.argv[1:]
    if commit == "--store":
        return store_all(int(version), Path("files"))
    from common import releases

    destination = releases.ROOT / "tests" / "fixtures" / f"release_v{version}.tar.xz"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = releases.unpack(commit, folder)
        # Pickles hold source paths, so all that runs is copied to the neutral folder.
        shutil.copytree(releases.ROOT / "tests" / "support", folder / "support")
        shutil.copy(__file__, folder / "store.py")
        (folder / "files").mkdir()
        command = [sys.executable, "-W", "ignore", "store.py", "--store", version]
        subprocess.run(command, cwd=folder, env=environment, check=True)
        with tarfile.open(destination, "w:xz") as archive:
            for file in sorted((folder / "files").iterdir()):
                archive.add(file, file.name, filter=without_owner)


if __name__ == "__main__":
    main()

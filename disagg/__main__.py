"""The entry point of the `disagg` command, and of `python -m disagg`."""

from disagg.common.import_path import drop_working_folder


def main() -> None:
    drop_working_folder()  # before any library is imported
    from disagg.cli.main import main as run

    run()


if __name__ == "__main__":
    main()

from jupyter_gpumem.probes.user_code import is_user_file


def test_what_pip_put_into_the_users_own_folder_is_a_library(tmp_path, monkeypatch):
    files = ["library/__init__.py", "single.py", "mine/__init__.py", "utils.py", "library-1.0.dist-info/RECORD"]
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("library/__init__.py,sha256=x,1\r\nsingle.py,,\r\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert [is_user_file(str(tmp_path / name)) for name in files[:4]] == [False, False, True, True]

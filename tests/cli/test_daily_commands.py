import json

from tests.daily.simulated_days import format_day, get_day, get_days


def test_exit_codes_and_output_of_update_status_and_rollback(run_command, tmp_path):
    get_days(9).write_csv("history.csv")
    get_day(9).head(20).write_csv("short.csv")
    assert run_command("update model history.csv --time time --label label --policy iu --lr 0.1")[0] == 0
    exit_code, _, stderr = run_command("update model short.csv --dim 3")
    assert exit_code == 2
    assert 'setting "dim"' in stderr
    exit_code, _, stderr = run_command("update model short.csv")
    assert exit_code == 3
    assert 'its check "rows"' in stderr
    assert f'The gate stopped {format_day(9)}, at "rows"' in run_command("status model")[1]
    assert run_command(f"update model --accept {format_day(9)}")[0] == 0
    assert json.loads(run_command("status model --json")[1])["rows_learned"] == 2720
    assert run_command("rollback model")[0] == 0
    assert json.loads(run_command("status model --json")[1])["learned_through"] == format_day(8)
    (tmp_path / "model" / "versions" / "1.safetensors").write_text("")
    exit_code, _, stderr = run_command("status model")
    assert exit_code == 2
    assert "versions/1.safetensors" in stderr

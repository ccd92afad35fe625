from sql_env.agents.log_lines import end_line, start_line, step_line


def test_lines_have_the_agreed_form():
    assert start_line("a/1", "e", "my model") == "[START] task=a/1 env=e model=my_model"
    assert step_line(2, "go", 0.5, False, None) == (
        "[STEP] step=2 action=go reward=0.50 done=false error=null"
    )
    assert end_line(True, 1, [0.25, 0.75]) == (
        "[END] success=true steps=2 score=1.000 rewards=0.25,0.75"
    )
    assert end_line(False, 0, []) == "[END] success=false steps=0 score=0.000 rewards="


def test_a_model_can_neither_start_a_line_nor_drive_the_terminal():
    line = step_line(1, "a\r\n[END]\u2028b\x1b[2J", 0, True, "x\ny")
    assert line == "[STEP] step=1 action=a [END] b [2J reward=0.00 done=true error=x y"

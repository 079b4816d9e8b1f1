from mentored.cli.output import print_table


def test_columns_line_up_beside_wide_and_combining_characters(capsys):
    print_table(["token", "p"], [["日本語", "1"], ["e\u0301", "22"]])
    assert capsys.readouterr().out.splitlines() == ["token    p", "日本語   1", "e\u0301       22"]

from tests.operator_page import PAGE, page


def test_the_page_of_operators_is_current():
    assert PAGE.read_text() == page(), "run: python -m tests.operator_page"

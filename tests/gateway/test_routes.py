from urllib.parse import quote

from hypothesis import given
from hypothesis import strategies as st

from llama_gateway.routes import canonical_path


@given(st.lists(st.sampled_from(["/", ".", "..", "%2e", "%2F", "%25", "v1", "%ff", "é", "#", "?"])))
def test_a_canonical_path_has_one_spelling(parts):
    path = canonical_path("/" + "".join(parts))
    assert canonical_path(quote(path)) == path
    assert path == "/" or not {"", ".", ".."} & set(path.split("/")[1:])

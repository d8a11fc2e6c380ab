import json

import pytest

from seawall.api import rbac


def test_no_rule_has_a_wildcard():
    assert "*" not in json.dumps([rbac.manifests("a"), rbac.VIEW_RULES, rbac.EDIT_RULES])


def test_a_scoped_install_has_only_nodes_and_token_reviews_across_the_cluster():
    roles = [each for each in rbac.manifests("own", ["a", "b"]) if each["kind"] == "ClusterRole"]
    assert [rule["resources"] for role in roles for rule in role["rules"]] == [["nodes"], ["tokenreviews"]]


@pytest.mark.sandbox
@pytest.mark.parametrize(
    ("verb", "resource", "namespace", "name", "allowed"),
    [
        ("get", "secrets", "seawall-system", "seawall-coordinator-tls", True),
        ("get", "secrets", "seawall-system", "another", False),
        ("list", "secrets", "seawall-system", "", False),
        ("get", "secrets", "default", "seawall-coordinator-tls", False),
        ("create", "secrets", "default", "", False),
        ("create", "pods", "default", "", True),
        ("patch", "pods", "default", "", False),
        ("patch", "nodes", "", "", False),
    ],
)
def test_what_the_operator_may_do(control_plane, verb, resource, namespace, name, allowed):
    spec = {
        "user": "system:serviceaccount:seawall-system:seawall",
        "resourceAttributes": {"verb": verb, "resource": resource, "namespace": namespace, "name": name},
    }
    review = control_plane.api.request(
        "POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec}
    )
    assert review["status"]["allowed"] is allowed

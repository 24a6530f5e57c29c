"""TLS and SASL/SCRAM, on a dedicated Apache Kafka node."""

import json
import os
import re
import socket
import subprocess
from urllib.request import urlopen

import pytest
from confluent_kafka.admin import AdminClient, ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion

from flowsieve.kafka import Broker
from tests.kafka_cluster import KafkaCluster
from tests.support import FLOWSIEVE_COMMAND, read_records, require_env_path, run_cli, wait_until, wait_until_contains

PASSWORD = "correct-horse-battery"


def create_certificate(directory, name):
    """Create a self-signed certificate for 127.0.0.1, and return the paths of its key and of the certificate."""
    key_path = directory / f"{name}.key"
    certificate_path = directory / f"{name}.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=kafka -addext"
    arguments = ["subjectAltName=IP:127.0.0.1", "-keyout", key_path, "-out", certificate_path]
    subprocess.run([*command.split(), *arguments], check=True)
    return key_path, certificate_path


@pytest.fixture(scope="module")
def secure_node(tmp_path_factory):
    """The addresses of the plaintext and the TLS listener, and the path of the certificate to trust."""
    require_env_path("FLOWSIEVE_TEST_KAFKA", "an Apache Kafka broker, which shows that Java and Maven are here")
    directory = tmp_path_factory.mktemp("kafka")
    key_path, certificate_path = create_certificate(directory, "broker")
    (directory / "keystore.pem").write_text(key_path.read_text() + certificate_path.read_text())
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        tls_address = f"127.0.0.1:{free_socket.getsockname()[1]}"
    properties = f"""
        listeners=PLAINTEXT://127.0.0.1:@PORT@,CONTROLLER://127.0.0.1:@CONTROLLER@,SASL_SSL://{tls_address}
        listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL
        ssl.keystore.type=PEM
        ssl.keystore.location={directory}/keystore.pem
        sasl.enabled.mechanisms=SCRAM-SHA-512
        listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=\
            org.apache.kafka.common.security.scram.ScramLoginModule required;
    """
    with KafkaCluster(directory, properties=properties) as cluster:
        plaintext_address = cluster.bootstrap
        admin = Broker(plaintext_address).create_client(AdminClient, {})
        scram = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
        user = UserScramCredentialUpsertion("sensor", scram, PASSWORD.encode())
        admin.alter_user_scram_credentials([user])["sensor"].result()
        Broker(plaintext_address).ensure_topics(["ready"], 1)  # comes after the user in the broker's metadata log
        yield plaintext_address, tls_address, certificate_path


@pytest.fixture
def login_options(secure_node, prefix, tmp_path):
    """Options for the TLS listener, with the password in a settings file."""
    _, tls_address, certificate_path = secure_node
    (tmp_path / "site.toml").write_text(f"""
        bootstrap = "{tls_address}"
        prefix = "{prefix}"
        [kafka]
        security.protocol = "sasl_ssl"
        sasl.mechanism = "SCRAM-SHA-512"
        sasl.username = "sensor"
        sasl.password = "{PASSWORD}"
        ssl.ca.location = "{certificate_path}"
    """)
    return ["--config", str(tmp_path / "site.toml")]


def test_pipeline_runs_over_tls_and_scram_without_leaking_the_password(
    secure_node, login_options, prefix, bundle, simulated, tmp_path
):
    outputs = [
        run_cli("topics", *login_options).stderr,
        run_cli("replay", simulated / "test.csv", *login_options).stderr,
    ]
    log_path = tmp_path / "log"
    with log_path.open("w") as log_file:
        arguments = ["detect", bundle, *login_options, "--metrics", "127.0.0.1:0", "-X", "debug=security,conf"]
        detector = subprocess.Popen([*FLOWSIEVE_COMMAND, *arguments], stderr=log_file)
    try:
        url = wait_until(lambda: re.search(r"Metrics at (\S+),", log_path.read_text()))[1]
        wait_until_contains(lambda: urlopen(url).read().decode(), 'flowsieve_flows_total{sensor="default"} 2000')
        outputs.append(urlopen(url).read().decode())
    finally:
        detector.terminate()
        assert detector.wait(30) == 0
    outputs.append(run_cli("incidents", *login_options, "--until-idle", "0", "--metrics", "127.0.0.1:0").stderr)
    settings_json = run_cli("settings", "--", "detect", bundle, *login_options).stdout

    assert read_records(Broker(secure_node[0], prefix), "incidents")
    assert json.loads(settings_json)["kafka"]["sasl.username"] == "sensor"
    assert not [text for text in [*outputs, log_path.read_text(), settings_json] if PASSWORD in text]


def test_wrong_password_is_reported_without_being_printed(login_options):
    process = run_cli(
        "topics", *login_options, expected_exit_code=2, env=os.environ | {"FLOWSIEVE_KAFKA_SASL_PASSWORD": "tr0ub4dor"}
    )
    assert "refused the login" in process.stderr
    assert "tr0ub4dor" not in process.stderr and PASSWORD not in process.stderr


def test_untrusted_broker_certificate_is_rejected(login_options, tmp_path):
    process = run_cli(
        "topics",
        *login_options,
        "-X",
        f"ssl.ca.location={create_certificate(tmp_path, 'other')[1]}",
        expected_exit_code=2,
    )
    assert "failed the TLS handshake" in process.stderr


def test_plaintext_to_a_tls_listener_error_names_security_protocol(secure_node):
    process = run_cli("topics", "--bootstrap", secure_node[1], "--connect-timeout", "1", expected_exit_code=2)
    assert "security.protocol" in process.stderr

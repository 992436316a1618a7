"""`adageo serve`: serve a policy to robots over HTTP."""

import argparse
import contextlib
import logging
from pathlib import Path
from typing import Any

from adageo_jax.cli.arguments import add_shared_arguments, create_integer_parser
from adageo_jax.cli.config_flags import add_config_arguments, parse_config_overrides
from adageo_jax.core import memory_usage
from adageo_jax.core.errors import InputError
from adageo_jax.core.file_io import resolve_path
from adageo_jax.data.served import RecordingDirectory
from adageo_jax.policy import replica
from adageo_jax.policy.checkpoint import Checkpoint
from adageo_jax.serve.address import Address, open_listening_socket, read_token

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, "checkpoint", required=True)
    add = parser.add_argument
    add("--record", type=Path, metavar="DIR", help="record each episode in this directory")
    help_text = "maximum open episodes (default: as many as fit in memory, up to 16 per device)"
    add("--max-episodes", type=create_integer_parser(1, 1024), metavar="N", help=help_text)
    parse_seconds = create_integer_parser(1, 86_400)
    help_text = "an episode expires after this time with no request (default: %(default)s)"
    add("--idle-timeout", type=parse_seconds, default=120, metavar="SECONDS", help=help_text)
    add_shared_arguments(parser, "allow_other_motion")
    add_config_arguments(parser)

    add = parser.add_argument_group("network").add_argument
    add("--host", default="127.0.0.1", help="needs a token unless loopback (default: %(default)s)")
    help_text = "0 selects a free port (default: %(default)s)"
    add("--port", type=create_integer_parser(0, 65_535), default=8000, metavar="N", help=help_text)
    help_text = "contains the token that clients must send (default: $ADAGEO_TOKEN, if it is set)"
    add("--token-file", type=Path, metavar="FILE", help=help_text)
    add("--tls-cert", type=Path, metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--tls-key", type=Path, metavar="FILE", help="the private key, if it is a separate file")


def run_command(args: argparse.Namespace) -> dict[str, Any]:
    if args.tls_key and not args.tls_cert:
        raise InputError("--tls-key needs --tls-cert")
    token, overrides = read_token(args.token_file), parse_config_overrides(args)
    address = Address(args.host, args.port, token, args.tls_cert, args.tls_key)
    memory_usage.reserve_device_memory(memory_usage.HABITAT_MEMORY_FRACTION)

    checkpoint = Checkpoint(args.checkpoint)
    settings = checkpoint.manifest.settings.override(overrides)
    if not args.allow_other_motion:
        replica.require_trained_motion(checkpoint, settings, "omit `motion`")
    recordings = args.record and RecordingDirectory(
        args.record,
        checkpoint=resolve_path(checkpoint.directory).name,
        checkpoint_fingerprint=checkpoint.fingerprint,
        settings=settings.model_dump(),
    )

    with open_listening_socket(address) as listening_socket:
        import jax

        from adageo_jax.serve.protocol import Limits
        from adageo_jax.serve.server import run_server
        from adageo_jax.serve.service import Service

        limits = Limits(episodes=args.max_episodes, idle_seconds=args.idle_timeout)
        service = Service(settings, limits, recordings)
        with run_server(service, address, listening_socket) as server:
            logger.info("settings: %s\nlistening on %s, and compiling", settings, server.url)
            if address.token and not address.certificate:
                logger.warning("without --tls-cert, the token and the frames are sent unencrypted")
            replicas = replica.load_replicas(checkpoint, settings, jax.local_devices())
            service.warm_up_replicas(replicas)
            with contextlib.suppress(KeyboardInterrupt, SystemExit):  # Ctrl-C, SIGTERM or SIGHUP
                logger.info("ready at %s, for %d episodes", server.url, service.limits.episodes)
                server.wait_for_signal()
    return service.get_totals() | {"recordings": args.record and str(args.record)}


def format_result(result: dict[str, Any]) -> str:
    summary = "Served {steps:,} steps in {episodes:,} episodes".format_map(result)
    return summary + (f"; recordings are in {result['recordings']}" if result["recordings"] else "")

"""The MITRE ATT&CK techniques that findings cite."""

from flowsieve.records import Technique

_RECONNAISSANCE = ("TA0043", "Reconnaissance")
_DISCOVERY = ("TA0007", "Discovery")
_CREDENTIAL_ACCESS = ("TA0006", "Credential Access")
_COMMAND_AND_CONTROL = ("TA0011", "Command and Control")
_EXFILTRATION = ("TA0010", "Exfiltration")
_IMPACT = ("TA0040", "Impact")

ACTIVE_SCANNING = Technique("T1595", "Active Scanning", *_RECONNAISSANCE)
SERVICE_DISCOVERY = Technique("T1046", "Network Service Discovery", *_DISCOVERY)
SYSTEM_DISCOVERY = Technique("T1018", "Remote System Discovery", *_DISCOVERY)
BRUTE_FORCE = Technique("T1110", "Brute Force", *_CREDENTIAL_ACCESS)
APPLICATION_PROTOCOL = Technique("T1071", "Application Layer Protocol", *_COMMAND_AND_CONTROL)
DNS_PROTOCOL = Technique("T1071.004", "Application Layer Protocol: DNS", *_COMMAND_AND_CONTROL)
NON_APPLICATION_PROTOCOL = Technique("T1095", "Non-Application Layer Protocol", *_COMMAND_AND_CONTROL)
FALLBACK_CHANNELS = Technique("T1008", "Fallback Channels", *_COMMAND_AND_CONTROL)
ALTERNATIVE_PROTOCOL = Technique("T1048", "Exfiltration Over Alternative Protocol", *_EXFILTRATION)
NETWORK_DENIAL = Technique("T1498", "Network Denial of Service", *_IMPACT)
ENDPOINT_DENIAL = Technique("T1499", "Endpoint Denial of Service", *_IMPACT)
UNENCRYPTED_PROTOCOL = Technique("T1048.003", "Exfiltration Over Unencrypted Non-C2 Protocol", *_EXFILTRATION)
REMOTE_SERVICES = Technique("T1133", "External Remote Services", "TA0001", "Initial Access")

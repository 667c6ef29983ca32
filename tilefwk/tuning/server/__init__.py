"""`tune-server`: a server's settings, searched by the device loop. Start with `tune`.

tune      from a script and its traffic to a stored winner and a report
options   what it is told
space     the settings that are tried, and which of them vLLM refuses or makes the same server of
search    which candidate gets the next start, by the `effects` that the runs so far suggest
runner    one run: a `launch` of the script, a `replay` of the traffic, and a look at its answers
stored    how the store knows a script again, and what it has measured of it
machine   the NPUs, who uses them, and the installed versions
keeper    the server's parent process, which ends all of it
guard     the middleware that asks every request for our key
"""

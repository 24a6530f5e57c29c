"""The routes that start and end a session."""

from fastapi import APIRouter, HTTPException, Request, Response, status
from fastapi.responses import RedirectResponse

from flowsieve.common import InputError
from flowsieve.console.access.authentication import Authenticator
from flowsieve.console.access.cookies import format_cookie
from flowsieve.console.access.sessions import SESSION_COOKIE, SESSION_SECONDS
from flowsieve.console.context import DEFAULT_AUTHOR, FormDependency, get_visitor
from flowsieve.console.pages import render_sign_in_page
from flowsieve.console.parameters import SignInForm, parse_parameters
from flowsieve.console.redirects import get_local_path

SIGN_IN_PATH = "/sign-in"
SIGN_OUT_PATH = "/sign-out"

router = APIRouter()


@router.get(SIGN_IN_PATH)
async def show_sign_in_page(request: Request) -> Response:
    next_path = get_local_path(request.query_params.get("next"))
    if get_visitor(request).has_session or not _get_authenticator(request).is_required:
        return RedirectResponse(next_path, status.HTTP_303_SEE_OTHER)
    return render_sign_in_page(request, next_path, None, status.HTTP_200_OK)


@router.post(SIGN_IN_PATH)
async def start_session(request: Request, form: FormDependency) -> Response:
    authenticator = _get_authenticator(request)
    next_path = get_local_path(form.get("next"))
    if not authenticator.is_required:
        return RedirectResponse(next_path, status.HTTP_303_SEE_OTHER)
    try:
        fields = parse_parameters(SignInForm, form)
        authenticator.verify_password(request, fields.password)
    except InputError as error:
        return render_sign_in_page(request, next_path, str(error), status.HTTP_400_BAD_REQUEST)
    except HTTPException as error:
        response = render_sign_in_page(request, next_path, error.detail, error.status_code)
        response.headers.update(error.headers or {})
        return response
    cookie_value = authenticator.sessions.create_cookie_value(fields.name or DEFAULT_AUTHOR)
    cookie = format_cookie(request, SESSION_COOKIE, cookie_value, SESSION_SECONDS)
    return RedirectResponse(next_path, status.HTTP_303_SEE_OTHER, {"Set-Cookie": cookie})


@router.post(SIGN_OUT_PATH)
async def end_session(request: Request) -> Response:
    authenticator = _get_authenticator(request)
    if session := authenticator.load_session(request):
        authenticator.sessions.revoke_session(session)
    cookie = format_cookie(request, SESSION_COOKIE, "", max_age=0)
    return RedirectResponse(SIGN_IN_PATH, status.HTTP_303_SEE_OTHER, {"Set-Cookie": cookie})


def _get_authenticator(request: Request) -> Authenticator:
    return request.app.state.authenticator
